//go:build !purego

#include "textflag.h"

// SUM64 feeds the 64 bytes at offset from base to the CRC in crc.
#define SUM64(offset, base, crc) \
	CRC32Q (offset+0)(base), crc  \
	CRC32Q (offset+8)(base), crc  \
	CRC32Q (offset+16)(base), crc \
	CRC32Q (offset+24)(base), crc \
	CRC32Q (offset+32)(base), crc \
	CRC32Q (offset+40)(base), crc \
	CRC32Q (offset+48)(base), crc \
	CRC32Q (offset+56)(base), crc

// FOLD moves the remainder one stride along, and adds data.
#define FOLD(remainder, data) \
	VPCLMULQDQ $0x00, Y15, remainder, Y14       \
	VPCLMULQDQ $0x11, Y15, remainder, remainder \
	VPXOR      data, Y14, Y14                   \
	VPXOR      Y14, remainder, remainder

// HALF takes in half a stride: 64 bytes at offset from base, then Y4 and Y5.
#define HALF(offset, base, first, second) \
	SUM64(offset, base, AX) \
	VMOVD AX, X6            \
	XORL  AX, AX            \
	VPXOR Y6, Y4, Y4        \
	FOLD(first, Y4)         \
	FOLD(second, Y5)

#define LOAD(offset) \
	VMOVDQU (offset+64)(SI), Y4 \
	VMOVDQU (offset+96)(SI), Y5

#define COPY(offset) \
	VMOVDQU (offset+0)(SI), Y7  \
	VMOVDQU (offset+32)(SI), Y8 \
	LOAD(offset)                \
	VMOVDQU Y7, (offset+0)(DI)  \
	VMOVDQU Y8, (offset+32)(DI) \
	VMOVDQU Y4, (offset+64)(DI) \
	VMOVDQU Y5, (offset+96)(DI)

// func foldWide(to, from *byte, size int, start uint32) uint32
TEXT ·foldWide(SB), NOSPLIT, $192-36
	MOVQ           to+0(FP), DI
	MOVQ           from+8(FP), SI
	MOVQ           size+16(FP), CX
	ADDQ           SI, CX
	MOVL           start+24(FP), AX
	NOTL           AX
	VBROADCASTI128 ·foldKeys(SB), Y15
	VPXOR          Y0, Y0, Y0
	VPXOR          Y1, Y1, Y1
	VPXOR          Y2, Y2, Y2
	VPXOR          Y3, Y3, Y3
	TESTQ          DI, DI
	JZ             sum

	// Each source byte is read once, so the CRC fits the copy even if the source changes.
copy:
	COPY(0)
	HALF(0, DI, Y0, Y1)
	COPY(128)
	HALF(128, DI, Y2, Y3)
	ADDQ $256, SI
	ADDQ $256, DI
	CMPQ SI, CX
	JB   copy
	JMP  finish

sum:
	LOAD(0)
	HALF(0, SI, Y0, Y1)
	LOAD(128)
	HALF(128, SI, Y2, Y3)
	ADDQ $256, SI
	CMPQ SI, CX
	JB   sum

	// The remainders, with the zeros between them, have the CRC of the whole.
finish:
	VPXOR   Y4, Y4, Y4
	VMOVDQU Y0, 0(SP)
	VMOVDQU Y1, 32(SP)
	VMOVDQU Y4, 64(SP)
	VMOVDQU Y4, 96(SP)
	VMOVDQU Y2, 128(SP)
	VMOVDQU Y3, 160(SP)
	VZEROUPPER
	MOVQ    SP, SI
	SUM64(0, SI, AX)
	SUM64(64, SI, AX)
	SUM64(128, SI, AX)
	NOTL    AX
	MOVL    AX, ret+32(FP)
	RET

// The rest is for processors that multiply only 16 bytes at a time.
#define FOLD16(remainder, data) \
	VPCLMULQDQ $0x00, X15, remainder, X14       \
	VPCLMULQDQ $0x11, X15, remainder, remainder \
	VPXOR      data, X14, X14                   \
	VPXOR      X14, remainder, remainder

// HALF16 takes in the half of a stride that lies at offset from base.
#define HALF16(offset, base, a, b, c, d) \
	SUM64(offset, base, AX)           \
	VMOVD AX, X8                      \
	XORL  AX, AX                      \
	VPXOR (offset+64)(base), X8, X8   \
	FOLD16(a, X8)                     \
	FOLD16(b, (offset+80)(base))      \
	FOLD16(c, (offset+96)(base))      \
	FOLD16(d, (offset+112)(base))

#define COPY32(offset) \
	VMOVDQU (offset)(SI), Y9 \
	VMOVDQU Y9, (offset)(DI)

#define COPY128(offset) \
	COPY32(offset+0)  \
	COPY32(offset+32) \
	COPY32(offset+64) \
	COPY32(offset+96)

// func foldNarrow(to, from *byte, size int, start uint32) uint32
TEXT ·foldNarrow(SB), NOSPLIT, $192-36
	MOVQ    to+0(FP), DI
	MOVQ    from+8(FP), SI
	MOVQ    size+16(FP), CX
	ADDQ    SI, CX
	MOVL    start+24(FP), AX
	NOTL    AX
	VMOVDQU ·foldKeys(SB), X15
	VPXOR   X0, X0, X0
	VPXOR   X1, X1, X1
	VPXOR   X2, X2, X2
	VPXOR   X3, X3, X3
	VPXOR   X4, X4, X4
	VPXOR   X5, X5, X5
	VPXOR   X6, X6, X6
	VPXOR   X7, X7, X7
	TESTQ   DI, DI
	JZ      sum

copy:
	PREFETCHT0 1024(SI)
	PREFETCHT0 1088(SI)
	PREFETCHT0 1152(SI)
	PREFETCHT0 1216(SI)
	COPY128(0)
	COPY128(128)
	HALF16(0, DI, X0, X1, X2, X3)
	HALF16(128, DI, X4, X5, X6, X7)
	ADDQ $256, SI
	ADDQ $256, DI
	CMPQ SI, CX
	JB   copy
	JMP  finish

sum:
	HALF16(0, SI, X0, X1, X2, X3)
	HALF16(128, SI, X4, X5, X6, X7)
	ADDQ $256, SI
	CMPQ SI, CX
	JB   sum

finish:
	VPXOR   Y8, Y8, Y8
	VMOVDQU X0, 0(SP)
	VMOVDQU X1, 16(SP)
	VMOVDQU X2, 32(SP)
	VMOVDQU X3, 48(SP)
	VMOVDQU Y8, 64(SP)
	VMOVDQU Y8, 96(SP)
	VMOVDQU X4, 128(SP)
	VMOVDQU X5, 144(SP)
	VMOVDQU X6, 160(SP)
	VMOVDQU X7, 176(SP)
	VZEROUPPER
	MOVQ    SP, SI
	SUM64(0, SI, AX)
	SUM64(64, SI, AX)
	SUM64(128, SI, AX)
	NOTL    AX
	MOVL    AX, ret+32(FP)
	RET
