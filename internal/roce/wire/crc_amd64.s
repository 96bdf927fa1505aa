//go:build !purego

#include "textflag.h"

// Throughout: X0 is the remainder, DI the next byte of the packet, and R8 is
// foldKeys, whose key for a distance of n bytes lies at offset 4n.

// The BTH's byte 4 counts as ones.
DATA congestionMask<>+0(SB)/8, $0x000000ff00000000
DATA congestionMask<>+8(SB)/8, $0
GLOBL congestionMask<>(SB), RODATA|NOPTR, $16

// The 16 bytes at offset n keep the last n bytes of a block.
DATA lastBytes<>+0(SB)/8, $0
DATA lastBytes<>+8(SB)/8, $0
DATA lastBytes<>+16(SB)/8, $-1
DATA lastBytes<>+24(SB)/8, $-1
GLOBL lastBytes<>(SB), RODATA|NOPTR, $32

// For Barrett's reduction: the polynomial, and x^64 divided by it.
DATA barrett<>+0(SB)/8, $0x1db710641
DATA barrett<>+8(SB)/8, $0x1f7011641
GLOBL barrett<>(SB), RODATA|NOPTR, $16

// FOLD moves acc along by the distance that key stands for.
#define FOLD(key, acc, tmp) \
	VPCLMULQDQ $0x00, key, acc, tmp; \
	VPCLMULQDQ $0x11, key, acc, acc; \
	VPXOR      tmp, acc, acc

// BTH starts the remainder from the state in AX and the BTH. Leading zeros
// leave a CRC alone, so the 12 bytes go to the end of the block.
#define BTH \
	LEAQ    ·foldKeys(SB), R8;         \
	VMOVDQU (DI), X0;                  \
	VMOVD   AX, X1;                    \
	VPOR    congestionMask<>(SB), X0, X0; \
	VPXOR   X1, X0, X0;                \
	VPSLLDQ $4, X0, X0;                \
	ADDQ    $12, DI

// SHORT takes in CX bytes: whole words, at most maxShort. Each block is folded
// straight to the end, so that no multiplication waits for another. The last
// block is loaded so as to overlap its predecessor, and masked.
#define SHORT(loop, last, done) \
	TESTQ   CX, CX;                  \
	JZ      done;                    \
	FOLD((R8)(CX*4), X0, X1);        \
	CMPQ    CX, $16;                 \
	JLE     last;                    \
loop:                                \
	VMOVDQU (DI), X2;                \
	ADDQ    $16, DI;                 \
	SUBQ    $16, CX;                 \
	FOLD((R8)(CX*4), X2, X1);        \
	VPXOR   X2, X0, X0;              \
	CMPQ    CX, $16;                 \
	JG      loop;                    \
last:                                \
	ADDQ    CX, DI;                  \
	LEAQ    lastBytes<>(SB), AX;     \
	VMOVDQU -16(DI), X2;             \
	VPAND   (AX)(CX*1), X2, X2;      \
	VPXOR   X2, X0, X0;              \
done:

// LOAD reads a stride from src into Y8 to Y11.
#define LOAD(src) \
	VMOVDQU 0(src), Y8;   \
	VMOVDQU 32(src), Y9;  \
	VMOVDQU 64(src), Y10; \
	VMOVDQU 96(src), Y11

#define STORE \
	VMOVDQU Y8, 0(DI);   \
	VMOVDQU Y9, 32(DI);  \
	VMOVDQU Y10, 64(DI); \
	VMOVDQU Y11, 96(DI)

// WIDEN spreads the remainder and the first stride over Y4 to Y7.
#define WIDEN \
	FOLD(64(R8), X0, X1);        \
	VPXOR          Y0, Y8, Y4;   \
	VMOVDQA        Y9, Y5;       \
	VMOVDQA        Y10, Y6;      \
	VMOVDQA        Y11, Y7;      \
	VBROADCASTI128 512(R8), Y3

#define LANE(data, acc) \
	VPCLMULQDQ $0x00, Y3, acc, Y1;  \
	VPCLMULQDQ $0x11, Y3, acc, acc; \
	VPXOR      data, Y1, Y1;        \
	VPXOR      Y1, acc, acc

// STRIDE takes in the stride that LOAD read.
#define STRIDE \
	LANE(Y8, Y4);  \
	LANE(Y9, Y5);  \
	LANE(Y10, Y6); \
	LANE(Y11, Y7)

// NARROW gathers Y4 to Y7 into the remainder.
#define NARROW \
	VBROADCASTI128 256(R8), Y3; \
	LANE(Y6, Y4);               \
	LANE(Y7, Y5);               \
	VBROADCASTI128 128(R8), Y3; \
	LANE(Y5, Y4);               \
	VEXTRACTI128   $1, Y4, X0;  \
	FOLD(64(R8), X4, X1);       \
	VPXOR          X4, X0, X0;  \
	VZEROUPPER

// REDUCE turns the remainder into a state in AX: 128 bits to 96, to 64, to 32.
#define REDUCE \
	VPCLMULQDQ $0x10, 64(R8), X0, X1;        \
	VPSRLDQ    $8, X0, X0;                   \
	VPXOR      X1, X0, X0;                   \
	VPXOR      X3, X3, X3;                   \
	VPBLENDW   $3, X0, X3, X1;               \
	VPSRLDQ    $4, X0, X0;                   \
	VPCLMULQDQ $0x00, 16(R8), X1, X1;        \
	VPXOR      X1, X0, X0;                   \
	VPBLENDW   $3, X0, X3, X1;               \
	VPCLMULQDQ $0x10, barrett<>(SB), X1, X1; \
	VPBLENDW   $3, X1, X3, X1;               \
	VPCLMULQDQ $0x00, barrett<>(SB), X1, X1; \
	VPXOR      X1, X0, X0;                   \
	VPEXTRD    $1, X0, AX

// func foldShort(state uint32, pkt *byte, rest int) uint32
TEXT ·foldShort(SB), NOSPLIT, $0-28
	MOVL state+0(FP), AX
	MOVQ pkt+8(FP), DI
	MOVQ rest+16(FP), CX
	BTH
	SHORT(restLoop, restLast, restDone)
	REDUCE
	MOVL AX, ret+24(FP)
	RET

// func foldWide(state uint32, pkt *byte, bulk, tail int) uint32
TEXT ·foldWide(SB), NOSPLIT, $0-36
	MOVL state+0(FP), AX
	MOVQ pkt+8(FP), DI
	MOVQ bulk+16(FP), DX
	MOVQ tail+24(FP), CX
	BTH
	LOAD(DI)
	WIDEN
	JMP  next

	PCALIGN $32

loop:
	LOAD(DI)
	STRIDE

next:
	ADDQ $128, DI
	SUBQ $128, DX
	JNZ  loop
	NARROW
	SHORT(tailLoop, tailLast, tailDone)
	REDUCE
	MOVL AX, ret+32(FP)
	RET

// func foldWideCopy(state uint32, pkt *byte, head int, src *byte, bulk, tail int) uint32
TEXT ·foldWideCopy(SB), NOSPLIT, $0-52
	MOVL state+0(FP), AX
	MOVQ pkt+8(FP), DI
	MOVQ head+16(FP), CX
	MOVQ src+24(FP), SI
	MOVQ bulk+32(FP), DX
	BTH
	SHORT(headLoop, headLast, headDone)
	LOAD(SI)
	STORE
	WIDEN
	JMP  next

	PCALIGN $32

loop:
	// The processor's own prefetcher stops at the end of each page.
	PREFETCHT0 1024(SI)
	PREFETCHT0 1088(SI)
	LOAD(SI)
	STORE
	STRIDE

next:
	ADDQ $128, SI
	ADDQ $128, DI
	SUBQ $128, DX
	JNZ  loop
	NARROW
	MOVQ tail+40(FP), CX
	SHORT(tailLoop, tailLast, tailDone)
	REDUCE
	MOVL AX, ret+48(FP)
	RET

// The rest is for processors that multiply only 16 bytes at a time. A stride then
// spreads over X4 to X11, and each macro is applied to all eight.
#define EACH(step) \
	step(0, X4);  \
	step(16, X5); \
	step(32, X6); \
	step(48, X7); \
	step(64, X8); \
	step(80, X9); \
	step(96, X10); \
	step(112, X11)

#define FIRST(at, acc) VMOVDQU at(DI), acc

#define FIRSTCOPY(at, acc) \
	VMOVDQU at(SI), acc; \
	VMOVDQU acc, at(DI)

#define TAKE(data, acc) \
	VPCLMULQDQ $0x00, X3, acc, X1;  \
	VPCLMULQDQ $0x11, X3, acc, acc; \
	VPXOR      data, X1, X1;        \
	VPXOR      X1, acc, acc

#define NEXT(at, acc) TAKE(at(DI), acc)

#define NEXTCOPY(at, acc) \
	VMOVDQU at(SI), X2; \
	VMOVDQU X2, at(DI); \
	TAKE(X2, acc)

// SPREAD adds the remainder to the first stride.
#define SPREAD \
	FOLD(64(R8), X0, X1); \
	VPXOR   X0, X4, X4;   \
	VMOVDQU 512(R8), X3

// GATHER folds X4 to X11 into the remainder.
#define GATHER \
	VMOVDQU 256(R8), X3; \
	TAKE(X8, X4);        \
	TAKE(X9, X5);        \
	TAKE(X10, X6);       \
	TAKE(X11, X7);       \
	VMOVDQU 128(R8), X3; \
	TAKE(X6, X4);        \
	TAKE(X7, X5);        \
	VMOVDQU 64(R8), X3;  \
	TAKE(X5, X4);        \
	VMOVDQA X4, X0

// func foldNarrow(state uint32, pkt *byte, bulk, tail int) uint32
TEXT ·foldNarrow(SB), NOSPLIT, $0-36
	MOVL state+0(FP), AX
	MOVQ pkt+8(FP), DI
	MOVQ bulk+16(FP), DX
	MOVQ tail+24(FP), CX
	BTH
	EACH(FIRST)
	SPREAD
	JMP  next

	PCALIGN $32

loop:
	EACH(NEXT)

next:
	ADDQ $128, DI
	SUBQ $128, DX
	JNZ  loop
	GATHER
	SHORT(tailLoop, tailLast, tailDone)
	REDUCE
	MOVL AX, ret+32(FP)
	RET

// func foldNarrowCopy(state uint32, pkt *byte, head int, src *byte, bulk, tail int) uint32
TEXT ·foldNarrowCopy(SB), NOSPLIT, $0-52
	MOVL state+0(FP), AX
	MOVQ pkt+8(FP), DI
	MOVQ head+16(FP), CX
	MOVQ src+24(FP), SI
	MOVQ bulk+32(FP), DX
	BTH
	SHORT(headLoop, headLast, headDone)
	EACH(FIRSTCOPY)
	SPREAD
	JMP  next

	PCALIGN $32

loop:
	PREFETCHT0 1024(SI)
	PREFETCHT0 1088(SI)
	EACH(NEXTCOPY)

next:
	ADDQ $128, SI
	ADDQ $128, DI
	SUBQ $128, DX
	JNZ  loop
	GATHER
	MOVQ tail+40(FP), CX
	SHORT(tailLoop, tailLast, tailDone)
	REDUCE
	MOVL AX, ret+48(FP)
	RET
