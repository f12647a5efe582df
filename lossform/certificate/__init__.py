"""The check of an answer. It reads the user's problem and the numbers that the user gets, and no solver's word."""
