package verbs

import "github.com/farwire/farwire/internal/device/roce"

func init() { backends["roce"] = backend{open: roce.Open, list: roce.List} }
