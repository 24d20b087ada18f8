"""One-spike networks as circuits of stock neurons, which both Lava and NIR take."""
