"""Selection of a worker layout that fits the hardware. It only estimates: it loads no weights and starts no Ray."""
