"""Turns a rule into Programs, by running it on proxies: one Program for each branch that its numbers take."""
