"""Input checks, fitted state and the exact rank: what every other layer stands on."""
