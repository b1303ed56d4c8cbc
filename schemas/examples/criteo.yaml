# Criteo's Display Advertising Challenge and terabyte logs: tab-separated, with no header.
label: click
input:
  columns: [click, I1, I2, I3, I4, I5, I6, I7, I8, I9, I10, I11, I12, I13,
            C1, C2, C3, C4, C5, C6, C7, C8, C9, C10, C11, C12, C13,
            C14, C15, C16, C17, C18, C19, C20, C21, C22, C23, C24, C25, C26]
fields:
  I1: numeric
  I2: numeric
  I3: numeric
  I4: numeric
  I5: numeric
  I6: numeric
  I7: numeric
  I8: numeric
  I9: numeric
  I10: numeric
  I11: numeric
  I12: numeric
  I13: numeric
  C1: &hashed {type: categorical, min_count: 10}
  C2: *hashed
  C3: *hashed
  C4: *hashed
  C5: *hashed
  C6: *hashed
  C7: *hashed
  C8: *hashed
  C9: *hashed
  C10: *hashed
  C11: *hashed
  C12: *hashed
  C13: *hashed
  C14: *hashed
  C15: *hashed
  C16: *hashed
  C17: *hashed
  C18: *hashed
  C19: *hashed
  C20: *hashed
  C21: *hashed
  C22: *hashed
  C23: *hashed
  C24: *hashed
  C25: *hashed
  C26: *hashed
