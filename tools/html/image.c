/* A PNG with a palette, as a data URL. As shapes, a full heat map would take a megabyte. */
#include "tools/html/drawing.h"

#include <stdlib.h>
#include <string.h>
#include <zlib.h>

enum { MOST_COLOURS = 256, FIXED_BYTES = 1024 /* all but the pixels, with a full palette */ };

static uint8_t *put_big_endian(uint8_t *to, uint32_t value, int bytes) {
    while (bytes-- > 0)
        *to++ = (uint8_t)(value >> 8 * bytes);
    return to;
}

static uint8_t *put_chunk(uint8_t *to, const char *type, const uint8_t *data, size_t bytes) {
    uint8_t *checked = put_big_endian(to, (uint32_t)bytes, 4);
    to = mempcpy(mempcpy(checked, type, 4), data, bytes);
    return put_big_endian(to, (uint32_t)crc32_z(0, checked, bytes + 4), 4);
}

static uint8_t *put_head(uint8_t *to, int width, int height, const uint32_t *colours, int count) {
    uint8_t header[13] = {[8] = 8, [9] = 3}; /* 8 bits a pixel, which index the palette */
    uint8_t palette[3 * MOST_COLOURS];
    put_big_endian(put_big_endian(header, (uint32_t)width, 4), (uint32_t)height, 4);
    for (int i = 0; i < count; i++)
        put_big_endian(palette + 3 * i, colours[i], 3);
    to = put_chunk(mempcpy(to, "\x89PNG\r\n\x1a\n", 8), "IHDR", header, sizeof header);
    return put_chunk(to, "PLTE", palette, 3 * (size_t)count);
}

static void write_base64(FILE *stream, const uint8_t *data, size_t bytes) {
    static const char digits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    for (size_t at = 0; at < bytes; at += 3) {
        uint32_t group = 0;
        for (size_t i = at; i < at + 3; i++)
            group = group << 8 | (i < bytes ? data[i] : 0);
        for (size_t i = 0; i < 4; i++)
            fputc(at + i <= bytes ? digits[group >> (18 - 6 * i) & 63] : '=', stream);
    }
}

void moe4_page_image(moe4_page *page, const uint8_t *pixels, int width, int height,
                     const uint32_t *colours, int colour_count) {
    size_t line_bytes = (size_t)width + 1; /* each begins with its filter: 0, none */
    size_t raw_bytes = line_bytes * (size_t)height;
    uLongf packed_bytes = compressBound(raw_bytes);
    uint8_t *raw = calloc(raw_bytes + 2 * packed_bytes + FIXED_BYTES, 1);
    for (size_t y = 0; raw && y < (size_t)height; y++)
        memcpy(raw + y * line_bytes + 1, pixels + y * (size_t)width, (size_t)width);
    if (raw && compress(raw + raw_bytes, &packed_bytes, raw, raw_bytes) == Z_OK) {
        uint8_t *png = raw + raw_bytes + packed_bytes;
        uint8_t *end = put_head(png, width, height, colours, colour_count);
        end = put_chunk(put_chunk(end, "IDAT", raw + raw_bytes, packed_bytes), "IEND", raw, 0);
        fputs("data:image/png;base64,", page->file.stream);
        write_base64(page->file.stream, png, (size_t)(end - png));
    } else {
        page->incomplete = true;
    }
    free(raw);
}
