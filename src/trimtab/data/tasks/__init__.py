"""The examples of a suite of probing tasks, from treebanks, SentEval's files and the user's own."""
