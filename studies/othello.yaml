description: Train a small model on random games of Othello, read the board from it, and flip a square.
model: {id: data/othello_model, untrained: true}
world:
  othello: {size: 6}
  labels: mine_or_theirs
  rivals: black_or_white
  unscored: empty
  least_valid: 0.93
