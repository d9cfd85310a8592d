"""The rules for time series and streams, which adapt as labels come in."""
