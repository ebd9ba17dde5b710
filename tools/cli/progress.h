/* One progress bar on standard error, drawn only on a terminal. For one thread at a time. */
#ifndef MOE4_CLI_PROGRESS_H
#define MOE4_CLI_PROGRESS_H

/* `fraction` runs from 0 to 1. Call it as often as you like: it draws ten times a second. */
void moe4_progress(double fraction, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Call it before printing anything else; moe4_note does so itself. */
void moe4_progress_clear(void);

#endif
