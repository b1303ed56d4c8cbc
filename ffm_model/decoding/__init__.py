"""Turns the columns of any format into the text and numbers that the transform graph takes."""
