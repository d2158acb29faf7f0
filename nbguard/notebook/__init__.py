"""The IPython extension: magics, configuration, the card and the panel."""
