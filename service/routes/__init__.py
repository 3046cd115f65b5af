"""The HTTP front end. Each module translates one API for the handlers."""
