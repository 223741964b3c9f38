"""Under a hand-over: counts how stock's rounds run, and holds its graphs to its eager pass."""
