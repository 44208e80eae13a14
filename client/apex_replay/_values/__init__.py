"""Turns users' values into arrays and back, or says what is wrong with them. No I/O."""
