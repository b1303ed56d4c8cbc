# MovieLens: ratings.csv joined with movies.csv on movieId. A rating of 4 or more is positive.
label:
  column: rating
  positive: [4, 4.5, 5]
  negative: [0.5, 1, 1.5, 2, 2.5, 3, 3.5]
time: timestamp
fields:
  userId: categorical
  timestamp: numeric
  weekday: weekday
  movieId: {type: categorical, candidate: true}
  genres: {type: categorical, separator: "|", candidate: true}
