AC_INIT([words], [1])
AC_CONFIG_HEADERS([config.h])
AC_PROG_CC
AC_CHECK_HEADERS([ctype.h fcntl.h limits.h sys/mman.h])
AC_TYPE_SIZE_T
AC_CHECK_SIZEOF([long])
AC_CHECK_FUNCS([getline memchr strlcpy])
AC_SEARCH_LIBS([sqrt], [m])
AC_CONFIG_FILES([Makefile])
AC_OUTPUT
