#include "tools/cli/progress.h"

#include "tools/cli/cli.h"

#include <math.h>
#include <stdarg.h>
#include <sys/ioctl.h>
#include <unistd.h>

enum { BAR_CELLS = 20, BAR_COLUMNS = BAR_CELLS + 9, DEFAULT_COLUMNS = 80 };

static bool drawn;
static double next_look;

/* A line that wrapped could not be erased. */
static size_t label_room(size_t most) {
    struct winsize window = {0};
    ioctl(STDERR_FILENO, TIOCGWINSZ, &window);
    size_t columns = window.ws_col > BAR_COLUMNS ? window.ws_col : DEFAULT_COLUMNS;
    return columns - BAR_COLUMNS < most ? columns - BAR_COLUMNS : most;
}

void moe4_progress(double fraction, const char *format, ...) {
    double now = moe4_seconds();
    if (now < next_look)
        return;
    next_look = now + 0.1;
    if (!isatty(STDERR_FILENO))
        return;
    char label[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(label, label_room(sizeof label), format, arguments);
    va_end(arguments);

    fraction = fmin(fmax(fraction, 0), 1);
    fprintf(stderr, "\r[%-*.*s] %3d%% ", BAR_CELLS, (int)(fraction * BAR_CELLS),
            "####################", (int)(fraction * 100));
    moe4_print_text(stderr, label);
    fputs("\033[K", stderr);
    drawn = true;
}

void moe4_progress_clear(void) {
    if (drawn)
        fputs("\r\033[K", stderr);
    drawn = false;
    next_look = 0;
}
