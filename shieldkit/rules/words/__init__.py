"""Rules in words: text that is read with `ast`, never run, and compiled to graphs.

`syntax` reads the text. `compiler` turns it into `terms`, with the help of `vocabulary`,
`functions` and `history`. `rule` is the constraint, and `harms` judges finished steps. Only
binding a rule loads CasADi and numba.
"""
