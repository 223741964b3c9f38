"""The kinds of round. Each owns all that depends on the shapes of its inputs."""
