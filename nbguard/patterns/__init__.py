"""Pure functions that recognise an error, a wait or a trend. Observers and diagnoses both use them."""
