"""This package turns data and a size or a budget into a complete config, for `torchtitan-mini init`.

rules.py        has the numbers of a good run, each with its source
survey.py       estimates the data's kind and length from a sample
vocabulary.py   finds or trains the tokenizer
shapes.py       finds the model of a family that has a given size
recipe.py       defines a Recipe, which holds all choices for one run
layout.py       fits a recipe to the GPUs, and predicts its time
budget.py       finds the best recipe for a number of GPU-hours
settings.py     turns a recipe into keys and comments, which document.py formats as TOML
choose.py       runs those steps for a request
output.py       writes the files, and describes them to the user
"""
