"""Servers, minions and a client for the tests to drive."""
