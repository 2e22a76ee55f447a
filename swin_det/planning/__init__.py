"""Works out a command's plan from its request, config, data and checkpoint."""
