"""Sample values and rows for SQL Server."""

# Each type with T-SQL for its edge values.
TYPES = {
    "bit": ["0", "1"],
    "tinyint": ["0", "255"],
    "smallint": ["-32768", "32767"],
    "int": ["-2147483648", "2147483647"],
    "bigint": ["-9223372036854775808", "9223372036854775807"],
    "decimal(38,10)": ["1234567890123456789.0123456789", "-9999999999999999999999999999.9999999999"],
    "numeric(38,0)": ["99999999999999999999999999999999999999", "0"],
    "decimal(5,5)": ["0.00001", "-0.99999"],
    "money": ["922337203685477.5807", "-922337203685477.5808", "123456789012345.6789"],
    "smallmoney": ["214748.3647", "-214748.3648"],
    "real": ["0.1", "-3.4e38", "1.2e-38"],
    "float": ["0.1e0", "1.7976931348623157e308", "-2.2250738585072014e-308", "0.30000000000000004e0"],
    "date": ["'0001-01-01'", "'9999-12-31'", "'1582-10-10'"],
    "time(7)": ["'00:00:00'", "'23:59:59.9999999'"],
    "time(0)": ["'12:34:56'"],
    "time(3)": ["'12:34:56.789'"],
    "smalldatetime": ["'19000101'", "'2079-06-06T23:59:00'"],
    "datetime": ["'17530101'", "'9999-12-31T23:59:59.997'", "'1969-12-31T23:59:59.003'"],
    "datetime2(0)": ["'2024-02-29 01:02:03'"],
    "datetime2(6)": ["'0001-01-01 00:00:00.000001'", "'1969-12-31 23:59:59.999999'"],
    "datetime2(7)": ["'0001-01-01 00:00:00.0000001'", "'9999-12-31 23:59:59.9999999'"],
    "datetimeoffset(7)": ["'2024-03-01 00:30:00.1234567 +05:45'", "'1900-01-01 23:59:59.9999999 -14:00'"],
    "datetimeoffset(2)": ["'2024-03-01 00:30:00.12 -00:30'"],
    "char(5)": ["'ab'", "''"],
    "varchar(20)": ["''", r"'\N'", "'NULL'", "'é€ trailing '"],
    "varchar(20) COLLATE Latin1_General_CS_AS": ["N'Grüße'"],
    "varchar(8000)": ["REPLICATE('é', 8000)"],
    "nchar(3)": ["N'ü'"],
    "nvarchar(40)": ["N'日本語 😀'", r"N'it''s \ $x " "q" " -- ; ?'", "N'a' + NCHAR(0) + NCHAR(10) + NCHAR(13) + N'b'"],
    "sysname": ["N'name'"],
    "varchar(max)": ["REPLICATE(CAST('x' AS varchar(max)), 20000)", "''"],
    "nvarchar(max)": ["REPLICATE(CAST(N'ж' AS nvarchar(max)), 20000)", "N''"],
    "text": ["'old text'"],
    "ntext": ["N'old ж'"],
    "binary(4)": ["0x01"],
    "varbinary(8)": ["0x00FF", "0x"],
    "varbinary(max)": ["CAST(REPLICATE(CAST('ab' AS varchar(max)), 10000) AS varbinary(max))"],
    "image": ["0xDEADBEEF"],
    "uniqueidentifier": ["'00112233-4455-6677-8899-AABBCCDDEEFF'"],
    "xml": ["N'<a b=\"1\">ж</a>'"],
}


def numbers(count: int, first: int = 1) -> str:
    """A table `numbers` with one column `n`."""
    places = range(len(str(count - 1)))
    digits = ", ".join(f"(VALUES (0), (1), (2), (3), (4), (5), (6), (7), (8), (9)) AS d{place} (d)" for place in places)
    total = " + ".join(f"d{place}.d * {10**place}" for place in places)
    return f"(SELECT {total} + {first} AS n FROM {digits} WHERE {total} < {count}) AS numbers"
