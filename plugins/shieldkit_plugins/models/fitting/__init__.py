"""What every model that is fitted to a log needs, whatever its kind."""
