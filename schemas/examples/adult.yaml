# UCI Adult, as published: adult.data and adult.test have no header, and the labels of
# adult.test end in a full stop.
label: {column: income, positive: [">50K", ">50K."], negative: ["<=50K", "<=50K."]}
input:
  columns: [age, workclass, fnlwgt, education, education_num, marital_status, occupation,
            relationship, race, sex, capital_gain, capital_loss, hours_per_week,
            native_country, income]
fields:
  age: numeric
  education_num: numeric
  hours_per_week: numeric
  capital_gain: numeric
  capital_loss: numeric
  fnlwgt: numeric
  workclass: categorical
  occupation: categorical
  education: categorical
  marital_status: categorical
  relationship: categorical
  race: categorical
  sex: categorical
  native_country: categorical
