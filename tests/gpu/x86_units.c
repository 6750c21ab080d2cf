/* One instruction each, on 16 x 16 outputs. b holds pairs along k side by side: (k / 2, 16, 2). */
#include <immintrin.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <unistd.h>

__attribute__((target("avx512f,avx512bw,avx512bf16")))
int vdpbf16ps(const uint32_t *a, const uint32_t *b, float *c) {
    for (int row = 0; row < 16; row++) {
        __m512bh left = (__m512bh)_mm512_set1_epi32(a[row]), right = (__m512bh)_mm512_loadu_si512(b);
        _mm512_storeu_ps(c + 16 * row, _mm512_dpbf16_ps(_mm512_loadu_ps(c + 16 * row), left, right));
    }
    return 0;
}

static const struct {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} three_whole_tiles = {1, 0, {0}, {64, 64, 64}, {16, 16, 16}};

__attribute__((target("amx-tile,amx-bf16")))
int amx(const uint32_t *a, const uint32_t *b, float *c) {
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    if (syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA))
        return 1;
    _tile_loadconfig(&three_whole_tiles);
    _tile_loadd(0, c, 64);
    _tile_loadd(1, a, 64);
    _tile_loadd(2, b, 64);
    _tile_dpbf16ps(0, 1, 2);
    _tile_stored(0, c, 64);
    _tile_release();
    return 0;
}
