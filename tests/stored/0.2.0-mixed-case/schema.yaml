label: {column: Rating, positive: [4, 5], negative: [1, 2, 3]}
time: Timestamp
fields:
  userId: {type: categorical, input_name: user_id}
  Age: {type: numeric, edges: [20, 30], input_name: age}
  movieId: {type: categorical, candidate: true, input_name: movie_id}
  Genres: {type: categorical, separator: "|", candidate: true, input_name: genres}
