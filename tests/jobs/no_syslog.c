// Preloaded into stress-ng, which has no option to keep its runs out of the machine's log.

void syslog(int priority, const char *format, ...)
{
    (void)priority, (void)format;
}

void __syslog_chk(int priority, int flag, const char *format, ...)
{
    (void)priority, (void)flag, (void)format;
}
