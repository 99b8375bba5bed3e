"""Finds the cause of a hang in the dumps of torch's flight recorder, by the rules of the live verdict."""
