"""The places on this machine where qvl and other programs keep models. Other programs' stores are only read."""
