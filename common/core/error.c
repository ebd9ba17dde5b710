#include "common/core/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* Room for a path of PATH_MAX bytes, a tensor's name and the cause. */
enum { MESSAGE_BYTES = 6144 };

static _Thread_local char last_message[MESSAGE_BYTES];

void moe4_set_error(const char *format, ...) {
    char message[MESSAGE_BYTES] = ""; /* apart, since an argument may be the last message */
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    memcpy(last_message, message, sizeof message);
}

const char *moe4_last_error(void) {
    return last_message;
}
