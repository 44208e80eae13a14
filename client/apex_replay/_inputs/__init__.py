"""Turns users' values into arrays, or says what is wrong with them. No I/O."""
