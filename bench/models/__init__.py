"""The models that several sections run."""
