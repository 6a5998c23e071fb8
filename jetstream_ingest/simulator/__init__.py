"""A stand-in for Jetstream: made-up traffic, and a server that speaks the same protocol."""
