"""Lightning and the Hugging Face Trainer have checkpoints of their own. nbguard says when, and which run.

patches       wrap `fit` and `train` for the time of one cell
driver        what the two have in common
lightning     Lightning's part
transformers  Hugging Face's part
"""
