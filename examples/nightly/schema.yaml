label: click
fields:
  user: categorical
  age: numeric
  item: {type: categorical, candidate: true}
  genres: {type: categorical, separator: "|", candidate: true}
