"""Callbacks for other libraries' training loops. Each module imports its library, and nothing else imports them."""
