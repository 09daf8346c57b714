"""The Dreaming Variational Autoencoder: a world model from logs, and what is built on it."""
