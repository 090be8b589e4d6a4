//! Ioctl numbers and layouts agree with the system's `asm/sgx.h`.

use std::mem::offset_of;
use std::process::Command;

use ratel_driver::device::{
    AddPages, ModifyTypes, PAGE_MEASURE, RemovePages, RestrictPermissions, Run, request,
};

macro_rules! layout {
    ($rust:ty, $c:literal: $($field:ident),*) => {
        [
            (format!("sizeof(struct {})", $c), size_of::<$rust>() as u64),
            $((
                format!("offsetof(struct {}, {})", $c, stringify!($field)),
                offset_of!($rust, $field) as u64,
            ),)*
        ]
    };
}

#[test]
fn numbers_and_layouts_match() {
    let constants = [
        ("SGX_IOC_ENCLAVE_CREATE", request::CREATE),
        ("SGX_IOC_ENCLAVE_ADD_PAGES", request::ADD_PAGES),
        ("SGX_IOC_ENCLAVE_INIT", request::INIT),
        ("SGX_IOC_ENCLAVE_RESTRICT_PERMISSIONS", request::RESTRICT_PERMISSIONS),
        ("SGX_IOC_ENCLAVE_MODIFY_TYPES", request::MODIFY_TYPES),
        ("SGX_IOC_ENCLAVE_REMOVE_PAGES", request::REMOVE_PAGES),
        ("SGX_PAGE_MEASURE", PAGE_MEASURE),
    ];
    let mut ours = Vec::from(constants.map(|(name, value)| (name.to_owned(), value)));
    ours.extend(
        layout!(AddPages, "sgx_enclave_add_pages": src, offset, length, secinfo, flags, count),
    );
    ours.extend(layout!(RestrictPermissions, "sgx_enclave_restrict_permissions":
        offset, length, permissions, result, count));
    ours.extend(
        layout!(ModifyTypes, "sgx_enclave_modify_types": offset, length, page_type, result, count),
    );
    ours.extend(layout!(RemovePages, "sgx_enclave_remove_pages": offset, length, count));
    ours.extend(layout!(Run, "sgx_enclave_run":
        tcs, function, exception_vector, exception_error_code, exception_addr, user_data, reserved));

    let mut source = "#include <stddef.h>\n#include <asm/sgx.h>\n".to_owned();
    for (expression, value) in ours {
        source += &format!("_Static_assert({expression} == {value}, \"{expression}\");\n");
    }
    let path = format!("{}/sgx_header.c", env!("CARGO_TARGET_TMPDIR"));
    std::fs::write(&path, source).unwrap();
    let output = Command::new("cc").args(["-fsyntax-only", "-Werror", &path]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
