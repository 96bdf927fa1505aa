package model

import "math"

// RS544 has this many ten-bit symbols in a codeword, and corrects so many of them.
const (
	codewordSymbols    = 544
	symbolBits         = 10
	correctableSymbols = 15
)

// CodewordLoss returns the chance that RS544 cannot repair a codeword, if bit
// errors are independent.
func CodewordLoss(bitErrors float64) float64 {
	p := anyOf(bitErrors, symbolBits)
	if p == 0 || p == 1 {
		return p
	}
	logWays, loss := 0.0, 0.0
	for k := 1.0; k <= codewordSymbols; k++ {
		if logWays += math.Log((codewordSymbols + 1 - k) / k); k > correctableSymbols {
			loss += math.Exp(logWays + k*math.Log(p) + (codewordSymbols-k)*math.Log1p(-p))
		}
	}
	return min(loss, 1)
}

// anyOf returns the chance that one of n trials fails, even for tiny chances.
func anyOf(chance, n float64) float64 { return -math.Expm1(n * math.Log1p(-chance)) }

// FrameLoss returns a function from a frame's bytes to the chance that l loses
// it, or nil if it loses none.
func (l *Link) FrameLoss() func(bytes int) float64 {
	if l.PacketLoss == 0 && l.BitErrors == 0 {
		return nil
	}
	chance, bitsEach, straddled := l.BitErrors, 1.0, 0.0
	if l.FEC {
		// A frame starts anywhere in a codeword, so on average it touches one more.
		chance, bitsEach, straddled = CodewordLoss(l.BitErrors), CodewordBits, 1
	}
	return func(bytes int) float64 {
		if chance == 0 {
			return l.PacketLoss
		}
		return l.PacketLoss + (1-l.PacketLoss)*anyOf(chance, float64(8*bytes)/bitsEach+straddled)
	}
}
