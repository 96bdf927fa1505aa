package wire

// ConnectionSeed returns a checksum seed that depends on id alone, so that it
// holds through address translation. It suits packets of every length.
func ConnectionSeed(id uint32) Seed { return Seed{state: addWord(routePrefix, id)} }
