"""Draw every finding's card and each state of the sidebar in JupyterLab, light and dark, on one page."""
