package verbs

import "github.com/farwire/farwire/internal/roce"

func init() { backends["roce"] = backend{open: roce.Open, list: roce.List} }
