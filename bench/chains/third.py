CHAINS = []
