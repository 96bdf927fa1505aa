package verbs

import "github.com/farwire/farwire/internal/ibv"

func init() { backends["ibv"] = backend{open: ibv.Open, list: ibv.List} }
