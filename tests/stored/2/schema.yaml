label: y
fields:
  user: categorical
  tags: {type: categorical, separator: "|"}
  age: {type: numeric, edges: [20, 30]}
