"""What each GPU kernel must show on the real device, at start-up, before it is used."""
