label: {column: Rating, positive: [4, 5], negative: [1, 2, 3]}
time: Timestamp
fields:
  userId: categorical
  Weekday: weekday
  Age: {type: numeric, edges: [20, 30]}
  movieId: {type: categorical, candidate: true}
  Genres: {type: categorical, separator: "|", candidate: true}
