"""How the sensor decides which runs to launch."""
