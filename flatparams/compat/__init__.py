"""All that rests on torch's private names or unannounced behaviour."""
