"""The parts of front.py: saltgate in front of a real salt-master."""
